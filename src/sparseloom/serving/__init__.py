"""Answering requests with a trained model, over HTTP.

A request for predictions takes this way:

    connections.Connection         drops clients that stall, and bounds their number
    middleware.AuthMiddleware      checks the token, and measures the request
    lanes.Lanes                    reads the body within the limits, and picks a thread
    model.LoadedModel              the checkpoint that `reloader.ModelReloader` has in place just then
    predicting.PredictRoute        the rest, as follows
    request_scanner.RequestReader  JSON to `requests.Instances`, whose columns are Arrow text
    encoding.Encoder               columns to ids, by training's own functions
    lookups.Lookups                on the way, what joined files and histories bring
    runtime.predictor.Predictor    ids to predictions
    traffic.Traffic                counts those, the blanks and the unknown ids, for `metrics.Metrics`

One for recommendations goes from the `LoadedModel` to `recommending.RecommendRoute`.
"""
