lib_sources += files('control.c', 'letter.c', 'record.c', 'spec.c', 'survey.c')
