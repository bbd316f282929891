/* SPDX-License-Identifier: Apache-2.0 */
/*
 * dmlc::Error, from dmlc-core if the program could include that, and otherwise our own.
 *
 * dmlc-core defines that class and its macros without looking, so it can't come after us. We
 * include it here, which makes a later #include of it do nothing, and then put the macros back as
 * they were. So a program means the same whether or not the machine has dmlc-core.
 */
#pragma once
#pragma GCC system_header /* dmlc-core's warnings aren't for a program that never asked for it */

#include <stdexcept>
#include <string>

#if !defined(DMLC_LOGGING_H_) && __has_include(<dmlc/base.h>)
#include <dmlc/base.h>

/* A program that has configured dmlc-core's logging wants its macros. */
#if DMLC_USE_GLOG || DMLC_LOG_CUSTOMIZE || !DMLC_LOG_FATAL_THROW ||                                \
	defined(DMLC_USE_LOGGING_LIBRARY)
#include <dmlc/logging.h>
#else
/* clang-format off */
#define KVLANE_PS_PRAGMA(text) _Pragma(#text)
#define KVLANE_PS_PUSH(name) KVLANE_PS_PRAGMA(push_macro(name))
#define KVLANE_PS_POP(name) KVLANE_PS_PRAGMA(pop_macro(name))
#define KVLANE_PS_MACROS(X) \
	X("CHECK") X("CHECK_EQ") X("CHECK_NE") X("CHECK_LT") X("CHECK_LE") X("CHECK_GT") \
	X("CHECK_GE") X("CHECK_NOTNULL") \
	X("DCHECK") X("DCHECK_EQ") X("DCHECK_NE") X("DCHECK_LT") X("DCHECK_LE") X("DCHECK_GT") \
	X("DCHECK_GE") \
	X("LOG") X("LOG_IF") X("LOG_EVERY_N") X("LG") X("VLOG") X("DLOG") X("DLOG_IF") \
	X("LOG_INFO") X("LOG_WARNING") X("LOG_ERROR") X("LOG_FATAL") X("LOG_DFATAL") \
	X("LOG_QFATAL") X("DFATAL")
KVLANE_PS_MACROS(KVLANE_PS_PUSH)
#include <dmlc/logging.h>
KVLANE_PS_MACROS(KVLANE_PS_POP)
/* clang-format on */
#endif
#endif

#ifndef DMLC_LOGGING_H_
#define DMLC_LOGGING_H_ /* for a copy that isn't on the include path */

namespace dmlc
{

struct Error : std::runtime_error {
	explicit Error(const std::string &message) : std::runtime_error(message)
	{
	}
};

static inline void InitLogging(const char * /* argv0 */)
{
}

} // namespace dmlc
#endif
