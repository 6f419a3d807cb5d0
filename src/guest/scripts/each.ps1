$ErrorActionPreference = 'Stop'
$ProgressPreference = 'SilentlyContinue'
trap { [Console]::Error.WriteLine($_.Exception.GetBaseException().Message); exit 1 }
function Read-Payload($text) {
    $lines = $text.Split("`n") | Select-Object -SkipLast 1
    @($lines | ForEach-Object { [Text.Encoding]::UTF8.GetString([Convert]::FromBase64String($_)) })
}

# A program that is opened in this way inherits no handle, so one that lives on does not keep the agent waiting.
function Open-Program($program, $words, $folder) {
    $start = New-Object Diagnostics.ProcessStartInfo $program, $words
    $start.UseShellExecute, $start.WorkingDirectory = $true, $folder
    [Diagnostics.Process]::Start($start)
}

# Runs commands, each a program and its arguments, in $work. It stops at the first that fails, and returns how.
function Invoke-Each([string[]]$lines) {
    for ($at = 0; $at -lt $lines.Count; $at += 2) {
        try { $process = Open-Program $lines[$at] $lines[$at + 1] $work } catch { return "$($lines[$at]): $($_.Exception.GetBaseException().Message)" }
        $process.WaitForExit()
        if ($process.ExitCode) { return "$($lines[$at]) exited with code $($process.ExitCode)" }
    }
}

# The file stays locked until this script ends, so copies of the script take turns.
function Lock-File($path, $mode) {
    while ($true) {
        try { return [IO.File]::Open($path, $mode, 'ReadWrite', 'None') } catch [IO.IOException] {
            if (-not [IO.File]::Exists($path)) { exit }
            Start-Sleep -Milliseconds 500
        }
    }
}

function Get-Note($name) { [IO.Path]::Combine($notes, $name) }
