"""Multiple imputation by chained equations (MICE), across sites."""
