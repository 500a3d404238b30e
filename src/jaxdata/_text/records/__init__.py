"""Text records from files, hub data sets, `datasets` objects and lists, read in constant memory."""
