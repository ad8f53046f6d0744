"""A factorization machine on MovieLens, from a Spark DataFrame, with its tables on two shards.

    spark-submit examples/spark_movielens.py ratings.csv movies.csv --out hdfs://namenode:8020/models/fm

It saves to --out every 20 seconds. After a crash or Ctrl-C, the same command goes on from there, and ends with the
model that an unbroken run would have given.
"""

import argparse

from pyspark.sql import SparkSession
from pyspark.sql.functions import broadcast, split

import sparseloom as sl

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("ratings", help="CSV with userId, movieId and rating.")
parser.add_argument("movies", help="CSV with movieId and genres.")
parser.add_argument("--out", required=True, help="A folder or URI for the checkpoints.")
parser.add_argument("--max-steps", type=int, help="Stop at this step. A later run may go on.")
args = parser.parse_args()

spark = SparkSession.builder.appName("movielens-fm").getOrCreate()
ratings = spark.read.csv(args.ratings, header=True, escape='"')
movies = spark.read.csv(args.movies, header=True, escape='"')
frame = (
    ratings.join(broadcast(movies), "movieId", "left")
    .select("rating", "userId", "movieId", split("genres", r"\|").alias("genres"))
    .orderBy("userId", "movieId", "rating")  # A join promises no order, and a resume needs the same rows in the same.
)

model = sl.train(
    frame,
    label="rating",
    task="regression",
    model="fm",  # Pairs the user, the film and its genres with each other, and never a column with itself.
    dim=16,
    optimizer=sl.optim.Adagrad(lr=0.06, initial_accumulator=1e-6),
    l2=0.04,  # Once on each row that an example uses.
    holdout=0.05,  # Training stops when these examples stop improving, and the best model is kept.
    batch_size=1024,
    engine="spark",
    workers=2,
    shards=2,
    out=args.out,
    checkpoint_secs=20,
    max_steps=args.max_steps,
)
print(f"step {model.step}  fingerprint {model.fingerprint}")
spark.stop()
