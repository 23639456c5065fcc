"""Planning: each kernel turns a step of the core's schedule into commands for the loop nests."""
