"""`conv2d`: its checks, the methods that make its sums, and their gradients."""
