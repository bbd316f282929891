status_sources = files('command.c', 'connect.c', 'json.c', 'snapshot.c', 'table.c')
