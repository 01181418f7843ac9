"""The programs that the section `driver` runs with the watch on their driver calls, and without."""
