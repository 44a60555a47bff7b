"""A run from start to end: its folder, its loop, its log and whether it may go on."""
