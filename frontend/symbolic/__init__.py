"""The short way: `GraphBuilder`, and the methods of its symbols."""
