"""What the commands do, as functions on a loaded model. Long work reports its progress to the "opdock" logger."""
