"""`make card`: proves the CUDA path on this machine, offline, and writes a report for a bug tracker."""
