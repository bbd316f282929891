#pragma once

/* The colours, in a light and a dark theme, and the look of the charts. */
extern const char chart_style[];
/* What the page needs besides. */
extern const char page_style[];
