lib_sources += files('completion.c', 'lock.c', 'strand.c')
