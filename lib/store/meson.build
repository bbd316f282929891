lib_sources += files('planes.c', 'round.c', 'snapshot.c', 'table.c', 'tensor.c', 'updaters.c')
