"""The passes: trace and fold, recognise, decompose, partition, fuse, lay out, and plan memory."""
