"""A frontend process: it speaks HTTP and gRPC, and sends tensors straight to the workers.

`rest/` has a module for each family of routes, and `rpc/` has the gRPC service. They only translate: what a request
does is in `operations`, or in a module or package beside it, so that every transport gets the same behaviour.
"""
