"""Compiles YARA rules and matches them. This runs in a worker, since YARA's modules parse hostile files."""

import yara


class Scanner:
    def __init__(self, rule_files: list[str]) -> None:
        self._compiled = []
        self._errors: dict[str, str] = {}
        # Each file is compiled alone, so that a broken one does not take the others with it.
        for file in rule_files:
            try:
                self._compiled.append(yara.compile(filepath=file))
            except yara.Error as error:
                self._errors[file] = str(error)

    def errors(self) -> dict[str, str]:
        return self._errors

    def matching_rules(self, path: str) -> list[str]:
        return sorted({match.rule for rules in self._compiled for match in rules.match(path, fast=True)})
