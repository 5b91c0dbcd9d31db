"""From a graph to loop nests in LLVM IR, for any back end."""
