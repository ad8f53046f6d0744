"""The job from a DataFrame, with more processes than Spark has slots. A shard is killed on the way."""

import os
import sys
from pathlib import Path

from pyspark.sql import DataFrame, SparkSession
from support.jobs import JOB, after_a_checkpoint, as_table, nodes

import sparseloom as sl

data, out = map(Path, sys.argv[1:])
os.chdir(out.parent)
spark = SparkSession.builder.getOrCreate()
try:
    frame = spark.createDataFrame(as_table(data))
    assert isinstance(frame, DataFrame)
    for method in ("collect", "toPandas", "toArrow", "toLocalIterator"):
        setattr(type(frame), method, None)
    with after_a_checkpoint(out, lambda: nodes()["shard 1"].kill()):
        sl.train(frame, out=out, engine="spark", workers=2, shards=2, checkpoint_steps=4, **JOB)
    assert not nodes()
finally:
    spark.stop()
