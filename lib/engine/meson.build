lib_sources += files('chunk.c', 'engine.c', 'pool.c')
