#include "wire/survey.h"

#include "base/text.h"

void kvi_survey_sanitize(struct survey *survey)
{
	kvi_text_sanitize(survey->host, sizeof(survey->host));
	kvi_text_sanitize(survey->address, sizeof(survey->address));
	kvi_text_sanitize(survey->device, sizeof(survey->device));
	survey->counter_count = min_u64(survey->counter_count, MAX_SURVEY_COUNTERS);
	for (unsigned i = 0; i < survey->counter_count; i++)
		kvi_text_sanitize(survey->counters[i].name, sizeof(survey->counters[i].name));
}
