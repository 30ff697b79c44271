"""Config files, their merge order, value limits, and the constructors that define the settings."""
