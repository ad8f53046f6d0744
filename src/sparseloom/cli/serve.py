"""`sparseloom serve`."""

from functools import partial
from typing import Annotated

import typer

from sparseloom.cli.options import OwnModel, Threads, join_repeats, option, switch
from sparseloom.errors import InputError

Followed = Annotated[str, typer.Argument(metavar="DIR", help="The run's folder. DIR@STEP, @DAY or @ID pins one model.")]


def serve(
    run: Followed,
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Port 0 picks a free one.")] = "127.0.0.1:8000",
    model: OwnModel = None,
    threads: Threads = None,
    poll_secs: Annotated[float, typer.Option(metavar="S", help="How often to look for a new best checkpoint.")] = 1.0,
    exact: Annotated[bool, switch("--exact", "Score every item for a request, however large the catalogue.")] = False,
    max_instances: Annotated[int, typer.Option(metavar="N", help="In one request.")] = 10_000,
    max_ids: Annotated[int, typer.Option(metavar="N", help="In one request, over all its instances.")] = 2_000_000,
    max_body_bytes: Annotated[int, typer.Option(metavar="N", help="Of one request.")] = 16 << 20,
    token_file: Annotated[str | None, option("FILE", "The token for scoring. Default: SPARSELOOM_TOKEN.")] = None,
    embeddings_token_file: Annotated[str | None, option("FILE", "The token for /v1/embeddings.")] = None,
    metrics_token_file: Annotated[str | None, option("FILE", "A token that opens /metrics alone.")] = None,
    tls_cert: Annotated[str | None, option("FILE", "A PEM certificate, for HTTPS.")] = None,
    tls_key: Annotated[str | None, option("FILE", "Its private key.")] = None,
    insecure: Annotated[bool, switch("--insecure", "No TLS off loopback: a proxy or the network protects it.")] = False,
    shards: Annotated[
        list[str] | None, option("HOST:PORT,...", "Read rows from these `shard --read-only` processes.")
    ] = None,
    shard_token_file: Annotated[str | None, option("FILE", "Their token.")] = None,
    shard_tls_ca: Annotated[
        str | None, option("FILE", "Their certificate's issuer. Default: SPARSELOOM_TLS_CA.")
    ] = None,
    shard_tls_name: Annotated[
        str | None, option("NAME", "What their certificate is for, if not their addresses.")
    ] = None,
    shard_insecure: Annotated[bool, switch("--shard-insecure", "Send their token without TLS.")] = False,
) -> None:
    """Answer HTTP requests with a run's best model, and take up each new one."""
    from sparseloom.models import catalog
    from sparseloom.remote import auth
    from sparseloom.remote.address import Address
    from sparseloom.serving import server
    from sparseloom.serving.limits import Limits
    from sparseloom.store.settings import check_float, check_int

    shard_addresses = join_repeats(shards)
    if shard_addresses is None and (shard_token_file or shard_tls_ca or shard_tls_name or shard_insecure):
        raise InputError("--shard-token-file, --shard-tls-ca, --shard-tls-name and --shard-insecure go with --shards.")
    access = auth.ServerAccess(
        token=auth.read_token(token_file),
        certificate=auth.read_file(tls_cert),
        key=auth.read_file(tls_key),
        insecure=insecure,
    )
    shard_access = auth.ClientAccess(
        token=auth.read_dedicated_token(shard_token_file),
        ca_certificate=auth.find_ca_certificate(shard_tls_ca) if shard_addresses else None,
        tls_name=shard_tls_name,
        insecure=shard_insecure,
        options=auth.OptionNames("--shard-token-file", "--shard-tls-ca", "--shard-tls-name", "--shard-insecure"),
    )
    limits = Limits(
        # Beyond this size, a context's repeats could overflow Arrow's 32-bit offsets.
        body_bytes=check_int("--max-body-bytes", max_body_bytes, 1, 128 << 20),
        instances=check_int("--max-instances", max_instances, 1, 2**24),
        ids=check_int("--max-ids", max_ids, 1, 2**28),
    )
    settings = server.Settings(
        listen=Address.parse(listen),
        access=access,
        embeddings_token=auth.read_dedicated_token(embeddings_token_file),
        metrics_token=auth.read_dedicated_token(metrics_token_file),
        limits=limits,
        poll_secs=check_float("--poll-secs", poll_secs, least=0.01, below=1e9),
        threads=None if threads is None else check_int("--threads", threads, 1, 2**31),
        exact=exact,
        shards=shard_addresses,
        shard_access=shard_access,
    )
    model_fn = None if model is None else catalog.find(model)
    server.serve(run, model_fn, settings, partial(print, flush=True))
