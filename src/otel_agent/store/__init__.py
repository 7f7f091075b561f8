"""The evals store: its schema, migrations, and the way from spans to rows. All SQL is here."""
