"""Moving sessions in and out of a store: export, import, pruning, and recordings to replay."""
