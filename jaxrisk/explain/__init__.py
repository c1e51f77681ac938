"""What a model's predictions and risk rest on: its rows, its columns and its seed."""
