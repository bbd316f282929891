lib_sources += files('arena.c', 'placement.c', 'region.c')
