lib_sources += files('control.c', 'letter.c', 'record.c', 'shape.c', 'spec.c', 'survey.c')
