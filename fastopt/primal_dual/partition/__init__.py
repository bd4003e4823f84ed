"""One problem spread over a Dask cluster's workers, each of which keeps a block of A's columns.

The default method runs in the user's process, and asks the workers for products (`columns.py`).

A first-order method runs the ordinary driver on every worker. Where the driver needs the other
blocks, the worker hands a message to the coordinator, in the user's process, which combines one
from each worker and sends the replies back.
"""
