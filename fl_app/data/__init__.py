"""Reading files, named and generated data sets, partitions and splits."""
