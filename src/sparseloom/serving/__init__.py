"""Answering requests with a trained model, over HTTP.

A request for predictions takes this way:

    connections.Connection         drops clients that stall, and bounds their number
    middleware.AuthMiddleware      checks the token, and measures the request
    lanes.Lanes                    reads the body within the limits, and picks a thread
    model.LoadedModel              the checkpoint that `reloader.ModelReloader` has in place just then
    predicting.PredictRoute        the rest, as follows
    request_scanner.RequestReader  JSON to `requests.Instances`, whose columns are Arrow text
    encoding.Encoder               columns to ids, by training's own functions
    runtime.predictor.Predictor    ids to predictions

One for recommendations goes from the `LoadedModel` to `recommending.RecommendRoute`.
"""
