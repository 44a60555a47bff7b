"""Config keys: fields that are validated, plugins that are found by name, and quantities with units."""
