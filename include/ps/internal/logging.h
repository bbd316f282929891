/* SPDX-License-Identifier: Apache-2.0 */
/* CHECK, LOG and their kin. Each stands alone, so a program may bring its own of any of them. */
#pragma once

#include <cstdlib>
#include <cstring>
#include <ctime>
#include <utility>

#include "support.h"

namespace kvlane_ps
{

inline int Verbosity()
{
	static const char *const setting = std::getenv("PS_VERBOSE");
	static const int level = setting ? std::atoi(setting) : 0;

	return level;
}

class LogText
{
public:
	LogText(const char *level, const char *file, int line)
	{
		const char *slash = std::strrchr(file, '/');
		const std::time_t now = std::time(nullptr);
		std::tm local;
		char clock[16];

		if (localtime_r(&now, &local) && std::strftime(clock, sizeof(clock), "%T ", &local))
			text_ << clock;
		text_ << level << ' ' << (slash ? slash + 1 : file) << ':' << line << ": ";
	}

	std::ostream &stream()
	{
		return text_;
	}

protected:
	std::ostringstream text_;
};

class LogLine : public LogText
{
public:
	using LogText::LogText;

	~LogLine()
	{
		PrintLine(text_.str());
	}
};

/* `&` binds less tightly than `<<`, so these see the finished text. */
struct Fatal {
	[[noreturn]] void operator&(std::ostream &stream) const
	{
		const std::string text = static_cast<std::ostringstream &>(stream).str();

		PrintLine(text);
		throw ::dmlc::Error(text);
	}
};

struct Discard {
	void operator&(std::ostream &) const
	{
	}

	/* For LOG_IF(FATAL, ...). */
	Fatal operator&(Fatal fatal) const
	{
		return fatal;
	}
};

template <typename Pointer>
Pointer NotNull(Pointer &&pointer, const char *name, const char *file, int line)
{
	if (pointer == nullptr)
		Fatal() & LogText("FATAL", file, line).stream()
				  << "Check failed: " << name << " is null";
	return std::forward<Pointer>(pointer);
}

} // namespace kvlane_ps

/* NOLINTBEGIN(bugprone-macro-parentheses): the caller's `<<` must bind to the stream */
#define KVLANE_PS_LOG(level) ::kvlane_ps::LogLine(level, __FILE__, __LINE__).stream()
#define KVLANE_PS_LOG_INFO KVLANE_PS_LOG("INFO")
#define KVLANE_PS_LOG_WARNING KVLANE_PS_LOG("WARNING")
#define KVLANE_PS_LOG_ERROR KVLANE_PS_LOG("ERROR")
#define KVLANE_PS_LOG_FATAL                                                                        \
	::kvlane_ps::Fatal() & ::kvlane_ps::LogText("FATAL", __FILE__, __LINE__).stream()
#define KVLANE_PS_LOG_QFATAL KVLANE_PS_LOG_FATAL
#ifdef NDEBUG
#define KVLANE_PS_DEBUG false
#define KVLANE_PS_LOG_DFATAL KVLANE_PS_LOG_ERROR
#else
#define KVLANE_PS_DEBUG true
#define KVLANE_PS_LOG_DFATAL KVLANE_PS_LOG_FATAL
#endif
#define KVLANE_PS_LOG_IF(log, condition) !(condition) ? (void)0 : ::kvlane_ps::Discard() & log
#define KVLANE_PS_CHECK(condition, text)                                                           \
	(condition) ? (void)0 : KVLANE_PS_LOG_FATAL << "Check failed: " text " "
#define KVLANE_PS_DCHECK(condition, text) KVLANE_PS_CHECK(!KVLANE_PS_DEBUG || (condition), text)

#ifndef LOG
#define LOG(level) KVLANE_PS_LOG_##level
#endif
#ifndef LL
#define LL KVLANE_PS_LOG_ERROR
#endif
#ifndef LG
#define LG KVLANE_PS_LOG_INFO
#endif
#ifndef LOG_IF
#define LOG_IF(level, condition) KVLANE_PS_LOG_IF(KVLANE_PS_LOG_##level, condition)
#endif
#ifndef DLOG
#define DLOG(level) KVLANE_PS_LOG_IF(KVLANE_PS_LOG_##level, KVLANE_PS_DEBUG)
#endif
#ifndef DLOG_IF
#define DLOG_IF(level, condition)                                                                  \
	KVLANE_PS_LOG_IF(KVLANE_PS_LOG_##level, KVLANE_PS_DEBUG && (condition))
#endif
/* As in dmlc-core, these two log every time. */
#ifndef VLOG
#define VLOG(level) KVLANE_PS_LOG_INFO
#endif
#ifndef LOG_EVERY_N
#define LOG_EVERY_N(level, n) KVLANE_PS_LOG_##level
#endif
#ifndef PS_VLOG
#define PS_VLOG(level) KVLANE_PS_LOG_IF(KVLANE_PS_LOG_INFO, (level) <= ::kvlane_ps::Verbosity())
#endif
/* NOLINTEND(bugprone-macro-parentheses) */

#ifndef CHECK
#define CHECK(condition) KVLANE_PS_CHECK(condition, #condition)
#endif
#ifndef CHECK_EQ
#define CHECK_EQ(a, b) KVLANE_PS_CHECK((a) == (b), #a " == " #b)
#endif
#ifndef CHECK_NE
#define CHECK_NE(a, b) KVLANE_PS_CHECK((a) != (b), #a " != " #b)
#endif
#ifndef CHECK_LT
#define CHECK_LT(a, b) KVLANE_PS_CHECK((a) < (b), #a " < " #b)
#endif
#ifndef CHECK_LE
#define CHECK_LE(a, b) KVLANE_PS_CHECK((a) <= (b), #a " <= " #b)
#endif
#ifndef CHECK_GT
#define CHECK_GT(a, b) KVLANE_PS_CHECK((a) > (b), #a " > " #b)
#endif
#ifndef CHECK_GE
#define CHECK_GE(a, b) KVLANE_PS_CHECK((a) >= (b), #a " >= " #b)
#endif
#ifndef CHECK_NOTNULL
#define CHECK_NOTNULL(pointer) ::kvlane_ps::NotNull((pointer), #pointer, __FILE__, __LINE__)
#endif

#ifndef DCHECK
#define DCHECK(condition) KVLANE_PS_DCHECK(condition, #condition)
#endif
#ifndef DCHECK_EQ
#define DCHECK_EQ(a, b) KVLANE_PS_DCHECK((a) == (b), #a " == " #b)
#endif
#ifndef DCHECK_NE
#define DCHECK_NE(a, b) KVLANE_PS_DCHECK((a) != (b), #a " != " #b)
#endif
#ifndef DCHECK_LT
#define DCHECK_LT(a, b) KVLANE_PS_DCHECK((a) < (b), #a " < " #b)
#endif
#ifndef DCHECK_LE
#define DCHECK_LE(a, b) KVLANE_PS_DCHECK((a) <= (b), #a " <= " #b)
#endif
#ifndef DCHECK_GT
#define DCHECK_GT(a, b) KVLANE_PS_DCHECK((a) > (b), #a " > " #b)
#endif
#ifndef DCHECK_GE
#define DCHECK_GE(a, b) KVLANE_PS_DCHECK((a) >= (b), #a " >= " #b)
#endif
