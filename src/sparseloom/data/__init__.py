"""From files and frames to batches of examples.

    discovery   finds the files that a user's paths mean
    formats     opens each as a `Reader`, which gives Arrow batches
    source      joins the readers into one run of numbered examples
    profiling   guesses what each column holds, which gives a `Schema`
    dataset     reads examples by number, through a `SpillFile` for formats that can't
    sampler     says which examples make up each batch
    schema      encodes them as `Examples`, by the rules in `cells` and with the side tables of `joins`
    loader      does those last three ahead of the trainer

`predictions` and `writers` go the other way, from results to files.
"""
