"""The domain: pure functions, tables and the store. Nothing here imports Prefect."""
