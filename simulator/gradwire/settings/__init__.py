"""The settings of a simulation, and those of its tables that are no plugins."""
