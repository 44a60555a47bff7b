"""The settings of a simulation, including its tables that are not plugins."""
