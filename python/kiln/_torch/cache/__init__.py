"""Keeps what AOTAutograd made of a graph, so that another process need not trace it again."""
