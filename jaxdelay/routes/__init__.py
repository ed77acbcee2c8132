"""`identify` and `learn`: short pipelines that send a log down the route that suits it."""
