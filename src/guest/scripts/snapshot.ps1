# Copies up to $limit bytes of the file, folder or pattern that standard input names into $parts, in pieces of $piece
# bytes. The copy can neither block nor change while it is read. Prints its size and SHA-256, and what it lacks.
$ErrorActionPreference = 'Stop'
$ProgressPreference = 'SilentlyContinue'
function Write-Report($text) {
    $bytes = [Text.Encoding]::UTF8.GetBytes($text.Substring(0, [Math]::Min($text.Length, 2000)))
    [Console]::OpenStandardOutput().Write($bytes, 0, $bytes.Length)
}
function Exit-Missing($why) { Write-Report "sandpool missing $why"; exit }
trap { [Console]::Error.WriteLine($_.Exception.GetBaseException().Message); exit 1 }

$limit, $piece, $size = [long]$limit, [long]$piece, [long]0
$hash, $complaints = [Security.Cryptography.SHA256]::Create(), (New-Object Collections.ArrayList)
function Add-Complaint($name, $fault) { $null = $complaints.Add("${name}: $($fault.Exception.GetBaseException().Message)") }

function Add-Bytes([byte[]]$data, [long]$count) {
    for ($done = 0; $done -lt $count -and $size -lt $limit; $done += $step) {
        if ($size % $piece -eq 0) {
            if ($target) { $target.Close() }
            $script:target = [IO.File]::Create([IO.Path]::Combine($parts, "$($size / $piece)"))
        }
        $step = [Math]::Min([Math]::Min($count - $done, $limit - $size), $piece - $size % $piece)
        $target.Write($data, $done, $step)
        $null = $hash.TransformBlock($data, $done, $step, $null, 0)
        $script:size += $step
    }
}

# The agent itself could not open a file that is still being written.
function Open-File($file) { [IO.File]::Open($file, 'Open', 'Read', 'ReadWrite, Delete') }

# Adds exactly $length bytes, since a tar header has promised them.
function Add-Stream($name, $source, [long]$length) {
    $buffer = New-Object byte[] 262144
    for (; $length -gt 0 -and $size -lt $limit; $length -= $count) {
        $count = [Math]::Min($length, [long]$buffer.Length)
        try {
            if ($source) { $count = $source.Read($buffer, 0, $count) }
            if ($count -eq 0) { throw 'it shrank while it was read' }
        } catch {
            Add-Complaint "$name ends in zeros" $_
            $source, $count, $buffer = $null, 0, (New-Object byte[] 262144)
        }
        Add-Bytes $buffer $count
    }
}

function Add-Padding { Add-Bytes (New-Object byte[] 512) ((512 - $size % 512) % 512) }

function Add-Header($name, $kind, [long]$length, [long]$time, $link) {
    $header = New-Object byte[] 512
    # GNU's form gives a long name or link an entry of its own.
    foreach ($field in @('L', 0, $name), @('K', 157, "$link")) {
        $text = [Text.Encoding]::UTF8.GetBytes($field[2])
        [Array]::Copy($text, 0, $header, $field[1], [Math]::Min($text.Length, 100))
        if ($text.Length -gt 100) { Add-Header '././@LongLink' $field[0] $text.Length 0; Add-Bytes $text $text.Length; Add-Padding }
    }
    $mode = if ($kind -eq '5') { '0000755' } else { '0000644' }
    $octal = $length, [Math]::Max($time, [long]0) | ForEach-Object { [Convert]::ToString($_, 8).PadLeft(12, '0').Substring(0, 12) }
    [Text.Encoding]::ASCII.GetBytes("$mode`00000000`00000000`0$(-join $octal)        $kind").CopyTo($header, 100)
    [Text.Encoding]::ASCII.GetBytes('ustar  ').CopyTo($header, 257)
    $sum = [Convert]::ToString([Linq.Enumerable]::Sum([int[]]$header), 8).PadLeft(6, '0')
    [Text.Encoding]::ASCII.GetBytes("$sum`0").CopyTo($header, 148)
    Add-Bytes $header 512
}

# Windows' own tar gives up the whole tree at the first entry that it cannot open.
function Add-Entry($name, $entry) {
    if ($size -ge $limit -or $entry.FullName -eq $own) { return }
    $source, $length, $children, $link = $null, 0, @(), $null
    try {
        $time = ([DateTimeOffset]$entry.LastWriteTimeUtc).ToUnixTimeSeconds()
        if ($name -ne '.' -and $entry.Attributes.HasFlag([IO.FileAttributes]::ReparsePoint) -and $entry.LinkType) {
            $kind, $link = '2', "$($entry.Target)"
        } elseif ($entry -is [IO.DirectoryInfo]) {
            $kind, $children = '5', $entry.GetFileSystemInfos()
        } else {
            $kind, $source = '0', (Open-File $entry.FullName)
            $length = $source.Length
        }
    } catch { return Add-Complaint $name $_ }
    Add-Header $name $kind $length $time $link
    if ($source) { Add-Stream $name $source $length; Add-Padding; $source.Close() }
    foreach ($child in $children) { Add-Entry "$name/$($child.Name)" $child }
}

function Find-Matches($name, $entry, [string[]]$patterns) {
    if (-not $patterns) { return @{ Name = $name; Entry = $entry } }
    if ($entry -isnot [IO.DirectoryInfo]) { return }
    $pattern, $rest = $patterns
    if ($pattern -notmatch '[*?[]') {
        $child = Get-Item -Force -LiteralPath ([IO.Path]::Combine($entry.FullName, $pattern)) -ErrorAction SilentlyContinue
        if ($child) { Find-Matches "$name/$pattern" $child $rest }
        return
    }
    try { $children = $entry.GetFileSystemInfos() } catch { return Add-Complaint $name $_ }
    # A name such as a[1] does not match itself as a pattern.
    $found = $children | Where-Object { $_.Name -eq $pattern -or $_.Name -like $pattern.Replace('`', '``') }
    foreach ($child in $found) { Find-Matches "$name/$($child.Name)" $child $rest }
}

$given = [Text.Encoding]::UTF8.GetString([Convert]::FromBase64String([Console]::In.ReadToEnd()))
$root = [regex]::Match($given, '^(\\\\\?\\)?([A-Za-z]:)?[\\/]').Value
$below = $given.Substring($root.Length)
$path = $given
if (-not $root) { $root, $path = $work, "$work$([IO.Path]::DirectorySeparatorChar)$below" }
$null = [IO.Directory]::CreateDirectory($parts)
# Any other folder of that name is the sample's.
$own = [IO.Path]::GetFullPath([IO.Path]::Combine($work, '.sandpool'))
# Copies are named in the order of their making, and those that have been read would fill the disk.
[IO.Directory]::GetDirectories([IO.Path]::GetDirectoryName($parts)) | Where-Object { $_ -lt $parts } |
    Remove-Item -Recurse -Force -ErrorAction SilentlyContinue

$isFolder = [IO.Directory]::Exists($path)
if ($below -match '[*?]|\[.*\]') {
    $found = @(Find-Matches '.' ([IO.DirectoryInfo]$root) ($below -split '[\\/]' -ne ''))
    if (-not $found) { Exit-Missing (@('nothing matches it') + $complaints -join '; ') }
    foreach ($match in $found) { Add-Entry $match.Name $match.Entry }
    Add-Bytes (New-Object byte[] 1024) 1024
} elseif (-not $isFolder -and -not [IO.File]::Exists($path)) {
    Exit-Missing 'it does not exist'
} elseif ($archive) {
    if (-not $isFolder) { Exit-Missing 'it is not a folder' }
    Add-Entry '.' ([IO.DirectoryInfo]$path)
    Add-Bytes (New-Object byte[] 1024) 1024
} else {
    if ($isFolder) { Exit-Missing 'it is a folder; set archive' }
    $source = Open-File $path
    Add-Stream 'it' $source $source.Length
}

if ($target) { $target.Close() }
$null = $hash.TransformFinalBlock([byte[]]@(), 0, 0)
$sha256 = [BitConverter]::ToString($hash.Hash).Replace('-', '').ToLower()
Write-Report "sandpool copied $size $sha256`n$($complaints -join "`n")"
