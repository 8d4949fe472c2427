"""Reading rows from files and data frames."""
