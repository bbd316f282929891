lib_sources += files('arena.c', 'budget.c', 'placement.c', 'region.c', 'space.c')
