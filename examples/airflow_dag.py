"""A DAG for Airflow 3 that trains on each day once it is over. The workers need `sparseloom` on their PATH."""

from datetime import UTC, datetime, timedelta

from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG
from airflow.timetables.interval import CronDataIntervalTimetable

with DAG(
    "train_clicks",
    schedule=CronDataIntervalTimetable("@daily", timezone="UTC"),
    start_date=datetime(2026, 1, 1, tzinfo=UTC),
    catchup=True,
    max_active_runs=1,
    params={"logs": "/data/logs/{day}/part-*", "out": "/data/runs/clicks"},
):
    BashOperator(
        task_id="train",
        bash_command='sparseloom train "$LOGS" --days "$DAY" --out "$OUT"',
        env={"LOGS": "{{ params.logs }}", "DAY": "{{ data_interval_start | ds }}", "OUT": "{{ params.out }}"},
        append_env=True,
        depends_on_past=True,  # Days go in order.
        # A day that is missing or unfinished is refused, so the retries wait for it. One that was killed resumes.
        retries=12,
        retry_delay=timedelta(minutes=30),
    )
