"""Which earlier request one continues: by its content, by a reference in it, or by its bill."""
