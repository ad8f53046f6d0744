"""`sparseloom compile`."""

import itertools
import time
from contextlib import closing
from typing import Annotated

from sparseloom.cli.options import Threads, join_repeats, option, switch
from sparseloom.errors import InputError, choices


def compile_kernels(
    model: Annotated[list[str] | None, option("NAMES", "The models to compile. Default: all that are kernels.")] = None,
    dim: Annotated[int | None, option("N", "The dim that they will have. Default: their own.")] = None,
    config: Annotated[str | None, option("FILE", "A job's TOML file, for its model, dim and optimizers.")] = None,
    threads: Threads = None,
    quiet: Annotated[bool, switch("--quiet", "Show no progress.")] = False,
) -> None:
    """Compile the kernels now, as for an image or a cluster, so that no run has to."""
    from sparseloom.config.command import merge_options, settings_among
    from sparseloom.config.job import Job
    from sparseloom.config.values import split_commas
    from sparseloom.engines import precompile
    from sparseloom.kernels import cache, jit, parallel
    from sparseloom.models.catalog import BUILT_IN, TWO_TOWER, is_built_in
    from sparseloom.report.progress import Progress

    job = Job.of(settings_among(merge_options(config, {"dim": dim, "threads": threads})))
    settings = precompile.kernel_settings(job)
    names = split_commas(join_repeats(model) or settings.get("model", ""))
    for name in names:
        if not is_built_in(name):
            raise InputError(f'There is no model "{name}". {choices(name, [*BUILT_IN, TWO_TOWER])}')
    fused = [name for name, built_in in BUILT_IN.items() if built_in.fused]
    models = [variant for name in names or [*fused, TWO_TOWER] for variant in precompile.variants(name, settings)]

    folder = cache.folders()[-1]
    if not precompile.can_keep_kernels():
        raise InputError(f"Compiled kernels can't be kept in {folder}. Set NUMBA_CACHE_DIR to a folder for them.")
    started = time.monotonic()
    files_before = set(folder.glob("*.nbc"))
    numbers = itertools.count(1)
    with closing(Progress(quiet)) as progress, parallel.limit(job.threads):
        precompile.compile_all(models, on_kernel=lambda: progress.on_compiling(next(numbers)))

    num_compiled = len(set(folder.glob("*.nbc")) - files_before)
    seconds = time.monotonic() - started
    print(f"Compiled {num_compiled} kernels for {jit.target().name} in {seconds:.0f} s. They are in {folder}.")
