#include "scripts.h"

#include "report/places.h"

void locate_script(const char *self, const char *in_source, const char *installed,
		   char path[PATH_MAX])
{
	static const char tail[] = "/" BINDIR "/kvlane-bench";
	char build[PATH_MAX];
	int prefix = (int)strlen(self) - (int)strlen(tail);

	if (realpath(BUILD_DIR "/bench/kvlane-bench", build) && !strcmp(self, build))
		snprintf(path, PATH_MAX, "%s/%s", SOURCE_DIR, in_source);
	else if (DATADIR[0] != '/' && prefix >= 0 && !strcmp(self + prefix, tail))
		/* The installation may have been moved as a whole. */
		snprintf(path, PATH_MAX, "%.*s/%s/kvlane/%s", prefix, self, DATADIR, installed);
	else
		snprintf(path, PATH_MAX, "%s/kvlane/%s", FULL_DATADIR, installed);
}
