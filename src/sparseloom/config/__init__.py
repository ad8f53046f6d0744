"""A job's settings, and the defaults that follow from its data.

A setting takes this way, with `--lr 0.05` as the example:

1. `job.py` declares the field `lr`, and `cli/job_flags.py` makes its flag.
2. `command.py` lays the flags or keywords over the config file, and checks them as a `Job`: `command.flags.lr`.
3. `training/request.py` fills in what the command leaves out. On a resume that is the stored job, and
   `resume.apply_overrides` lays the flags over it: `job.optimizer["lr"]`.
4. For a new run, `defaults.resolve` makes every choice that is still open, once the data has been surveyed. It too
   leaves the rate in `job.optimizer["lr"]`.
5. `resolved.py` cuts the resolved job into the small configs that components take. One has each table's optimizer.
"""
