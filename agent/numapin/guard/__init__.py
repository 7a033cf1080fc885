"""The guard: a second NRI plugin, which answers for the containers that the agent did not answer for.

`publishing` runs in the agent and `plugin` in the guard. All that they share is the file that `table` describes.
"""
