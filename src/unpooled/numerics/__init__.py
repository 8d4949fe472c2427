"""Families, solvers and linear algebra: functions of arrays that know nothing of sites."""
