"""One problem spread over a Dask cluster's workers.

Every worker keeps a block of A's columns and runs the ordinary driver on it. Where the driver
needs the other blocks, the worker hands a message to the coordinator, in the user's process, which
combines one from each worker and sends the replies back.
"""
