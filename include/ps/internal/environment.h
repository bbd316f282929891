/* SPDX-License-Identifier: Apache-2.0 */
/* The variables that describe a job, and a program's own. */
#pragma once

#include <cmath>
#include <map>
#include <type_traits>

#include "../base.h"

namespace ps
{

class Environment
{
public:
	static Environment *Get()
	{
		static Environment environment;

		return &environment;
	}

	/*
	 * Sets these in the process's environment, where the library reads them, and undoes the
	 * Init before it. Like setenv, it must not run beside a thread that reads a variable.
	 */
	static Environment *Init(const std::unordered_map<std::string, std::string> &variables)
	{
		for (const auto &variable : variables)
			if (variable.first.empty() || variable.first.find('=') != std::string::npos)
				kvlane_ps::Throw("Environment::Init: \"", variable.first,
						 "\" is no name for a variable");
		for (const auto &old : Replaced())
			Set(old.first, old.second ? old.second->c_str() : nullptr);
		Replaced().clear();
		for (const auto &variable : variables) {
			const char *old = std::getenv(variable.first.c_str());

			Replaced()[variable.first].reset(old ? new std::string(old) : nullptr);
			Set(variable.first, variable.second.c_str());
		}
		return Get();
	}

	/* Null if the variable is unset. */
	const char *find(const char *name) const
	{
		return std::getenv(name);
	}

private:
	using Values = std::map<std::string, std::unique_ptr<std::string>>; /* null for unset */

	__attribute__((visibility("default"))) static Values &Replaced()
	{
		static Values values;

		return values;
	}

	static void Set(const std::string &name, const char *value)
	{
		if (value ? setenv(name.c_str(), value, 1) : unsetenv(name.c_str()))
			throw std::bad_alloc();
	}
};

/* Of a string: `fallback` if the variable is unset. */
template <typename Value>
typename std::enable_if<!std::is_arithmetic<Value>::value, Value>::type GetEnv(const char *name,
									       Value fallback)
{
	const char *text = std::getenv(name);

	return text ? Value(text) : fallback;
}

/* Of a number: `fallback` if it is unset or blank. Throws if Value can't hold it. */
template <typename Value>
typename std::enable_if<std::is_arithmetic<Value>::value, Value>::type GetEnv(const char *name,
									      Value fallback)
{
	using Limits = std::numeric_limits<Value>;
	const char *const text = std::getenv(name), *const blanks = " \t\r\n";
	char *end;

	if (!text || !text[std::strspn(text, blanks)])
		return fallback;

	const long double number = std::strtold(text, &end);

	if (end[std::strspn(end, blanks)] ||
	    !(number >= Limits::lowest() && number <= Limits::max()) ||
	    (Limits::is_integer && std::floor(number) < number))
		kvlane_ps::Throw(name, " is \"", text, "\", but must be a ",
				 Limits::is_integer ? "whole " : "", "number from ",
				 +Limits::lowest(), " to ", +Limits::max());
	return static_cast<Value>(number);
}

} // namespace ps
