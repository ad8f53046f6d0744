"""Files on a disk, S3 or HDFS, behind one kind of path."""
