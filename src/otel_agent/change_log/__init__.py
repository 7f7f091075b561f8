"""The `logs` table, which triggers write in the store and in an application's own database."""
