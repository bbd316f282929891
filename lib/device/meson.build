lib_sources += files('copier.c', 'cuda.c', 'stage.c')
